"""Web agents on WebArena-Lite and MiniWoB++: Table 4."""
