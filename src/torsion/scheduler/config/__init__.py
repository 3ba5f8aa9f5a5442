"""The scheduler's settings: reading maui.cfg, checking values and filling in defaults.

`maui_parser.py` turns text into settings, which are stored as text under the keys of `keys.py`.
`policy.py` turns those into the values that the scheduler uses, and `validate.py` points out the
settings that have no effect.

To add a setting, list it in `parameters.py` and read it in `policy.py`.
"""
