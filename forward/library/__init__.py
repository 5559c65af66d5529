"""What a `Cluster` is made of: requests, responses and API resources, all under trio.

`portal` runs them in a thread for `forward.sync` and `forward.aio`, which add no behaviour of their own.
"""
