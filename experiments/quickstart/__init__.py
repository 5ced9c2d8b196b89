"""The quickstart on several seeds, timed as a user would run it."""
