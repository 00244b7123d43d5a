"""Clips with beat and drum labels, on which the rhythm model trains."""
