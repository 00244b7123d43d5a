import sys

from keras_notes.cli import main

sys.exit(main())
