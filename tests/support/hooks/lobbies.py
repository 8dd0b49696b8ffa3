"""A gateway that is soon full. While a file `patient` is in `scratch`, it turns nobody away."""


def small(process, scratch):
    if process == "gateway":
        from keyturn.gateway import lobby, server

        server.MAX_CONNECTIONS, lobby.MAX_WAITING = 20, 10
        lobby.GRACE_SECONDS, lobby.MAX_HELD_BYTES = 0.2, 1 << 20
        act = lobby._from_hub
        lobby._from_hub = lambda *action: (scratch / "patient").exists() or act(*action)
