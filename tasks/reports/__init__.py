"""The report: one HTML page that shows a run, or compares recipes over their seeds.

`report_data.py` groups and scores the runs, `sections/` holds the parts of the page, and
`publishing.py` writes it.
"""
