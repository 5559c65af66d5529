"""The relay's server, `forward relay`: the in-cluster end of the transport `relay`."""
