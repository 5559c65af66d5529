"""The temporary relay: a Job on a stock Python image, to which the client sends its own code.

`manifest` describes the Job, whose command is the text of `loader`. `code` packs what the loader receives.
`job` is the life of one Job, and `pods` starts another whenever that is gone. In the pod, the loader hands
over to `forward.relay.temporary`.
"""
