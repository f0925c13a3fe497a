"""Pods, configuration, the plan and the report: values and pure functions."""
