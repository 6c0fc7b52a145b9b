"""Who runs where, and who yields. Pure functions of a `Snapshot`: no SQL, and no clock."""
