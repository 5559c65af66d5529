"""The relay's server, `forward relay`: the far end of the transport `relay`."""
