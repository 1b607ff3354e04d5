"""The side of a trial's sandbox that runs in the ranks: it keeps their writes and uploads from getting out."""
