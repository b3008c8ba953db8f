"""The commands for those who make and ship locks: `lock`, `audit` and `bundle`."""
