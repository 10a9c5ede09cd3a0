"""The code that handles a user's environment directly, in this interpreter or in `env.python`.

There it is loaded under another name, so its imports are relative. It may use only Python 3.9,
Gymnasium 0.28, NumPy 1 and the `child_process`, `errors` and `secret_detection` of `core/`.
"""
