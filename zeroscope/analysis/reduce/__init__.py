"""Makes traces smaller."""
