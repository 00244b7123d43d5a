"""Metrics and reports, and checks of labels against their audio."""
