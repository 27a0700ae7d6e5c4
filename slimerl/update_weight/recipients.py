"""Tracks which engines of a weight update are still alive."""

from slimerl.engine.state import Engine


class Recipients:
    """Holds the engines that an update began with. An engine that dies is left out, even if it restarts."""

    def __init__(self, engines: list[Engine]) -> None:
        self.engines = engines
        self._clients = {engine: engine.client for engine in engines}

    def survivors(self) -> list[Engine]:
        return [engine for engine, client in self._clients.items() if engine.has_survived(client)]

    def all_survive(self) -> bool:
        return len(self.survivors()) == len(self.engines)

    def urls(self) -> list[str]:
        return [client.url for client in self._clients.values()]
