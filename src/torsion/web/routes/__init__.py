"""The routes of the REST API, by subject. Each passes its request to the Python API.

The handlers are public in three ways. In the OpenAPI document, a handler's name is the operation's
id and its docstring is the description. Its parameters' names are those in the URL.
"""
