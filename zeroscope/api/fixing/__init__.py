"""`zeroscope fix`: edits from findings, each run in a scratch copy until the program is clean."""
