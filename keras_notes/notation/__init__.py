"""Assignment of staves, voices, note values and spellings to analysed notes."""
