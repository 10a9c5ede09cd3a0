"""The sections of the report's page. Each is a template, most with a module for its numbers."""
