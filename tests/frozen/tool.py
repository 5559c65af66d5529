"""Another project's program, which embeds the library and the commands."""

import sys
from urllib.request import urlopen

import forward
from forward.cli import main

if sys.argv[1:]:
    main()
with forward.sync.connect() as cluster, cluster.forward_http(forward.Target.service("web", port=80)) as local:
    print(urlopen(local.url).read().decode())
