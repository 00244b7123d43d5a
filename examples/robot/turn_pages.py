"""Follow a pianist through a musical score, and print when to turn the page. Requires the keras-notes package.

arecord -q -t raw -f S16_LE -c 1 -r 16000 | python turn_pages.py SCORE FIRST_BAR_OF_PAGE_2 FIRST_BAR_OF_PAGE_3 ...
"""

import sys
from bisect import bisect_right

import numpy as np

import keras_notes as kn

stream, follower = kn.Stream("piano", sample_rate=16000), kn.Follower(sys.argv[1])
first_bars, current_page = sorted(map(int, sys.argv[2:])), 1
while chunk := sys.stdin.buffer.read(640):
    position = follower.push(stream.push(np.frombuffer(chunk, "<i2", len(chunk) // 2)))
    # Pianists read ahead, so turn when the page's last bar begins. A backward jump selects an earlier page.
    if position and (target_page := 1 + bisect_right(first_bars, position.bar + 1)) != current_page:
        current_page = target_page
        print("turn to page", current_page, flush=True)
