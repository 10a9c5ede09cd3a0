"""The sections of the report's page.

A section is a template here, and a module of the same name if it has numbers of its own to compute.
To add one, include its template in `../page.html`, and pass its numbers in `../html_page.py`.
"""
