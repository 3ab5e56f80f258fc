"""Writes one self-contained HTML page about a run."""

from dlcore.report.page import REPORT_FILE, write_report

__all__ = ["REPORT_FILE", "write_report"]
