"""The temporary relay: a Job on a stock Python image, to which the client sends its own code.

`manifest` describes the Job, whose command is the text of `loader`. `code` packs the source files that the
loader receives. `job` creates, starts and deletes one Job, and `pods` starts a new Job whenever the previous
Job is gone. In the pod, the loader hands over to `forward.relay.temporary`.
"""
