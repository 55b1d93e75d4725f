"""Rules that drop or merge what changes nothing."""
