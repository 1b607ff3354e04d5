"""The edits that mend each kind of finding. A report prints the first as advice; `zeroscope fix` runs them in turn."""
