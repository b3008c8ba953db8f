"""What a command reads before it acts: the settings, the stored records, and what programs get now."""
