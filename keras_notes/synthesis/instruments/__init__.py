"""Sample-based and physically modelled instruments that render notes to audio."""
