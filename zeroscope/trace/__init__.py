"""The plain data model and its two stored forms: a rank's stream and a run's file."""
