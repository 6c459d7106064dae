"""The hardware row: checks and measures a real card, offline, and writes one report."""
