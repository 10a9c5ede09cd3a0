"""The code, files and variables that a run depends on.

`env_dependencies` and `provenance` record them, and `changes_on_resume` and `change_monitor`
compare them. `input_files` and `bundles` store and send them, as far as `secret_files` allows, and
`pool_checks` checks both ends of that. `main_definitions` sends a notebook's code to a group.
"""
