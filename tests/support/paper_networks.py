from maskrt.export.networks import paper


def make_networks_shallow(monkeypatch):
    """Keep every block of DSN and DFCN, with at most three layers in each."""
    monkeypatch.setattr(paper, "BLOCK_LAYER_COUNTS", (1, 2, 1, 2))
    monkeypatch.setattr(paper.DFCN, "DOWN", (1, 2, 1, 1, 2))
    monkeypatch.setattr(paper.DFCN, "BOTTOM", 3)
