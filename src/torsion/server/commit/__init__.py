"""Applying events to the rules, and committing the result before any effect is performed.

The rules collect their changes and their effects, such as replies and orders, in a batch. `Engine`
joins the rules to the store. `Pipeline` drives the engine on the event loop, and handles failures.
"""
