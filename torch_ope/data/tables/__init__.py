"""Logs as tables. Only these modules need Arrow and pandas, so they are imported when a table is met."""
