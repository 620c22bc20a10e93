"""Two models that do not fit together take turns on one card. One replays a captured graph, and each has a CuPy array.

gpualloc run --limit 3GiB examples/park_models.py
"""

import cupy
import torch

import gpualloc

WIDTH, LAYERS, ROWS = 4096, 30, 64  # 1.9 GiB of weights


class Model:
    def __init__(self, seed: int, with_graph: bool) -> None:
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(LAYERS)]
        self.network = torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.LayerNorm(WIDTH))))
        self.network.cuda()
        self.table = cupy.random.default_rng(seed).standard_normal((1024, ROWS, WIDTH // 8), dtype=cupy.float32)
        self.rows = torch.zeros(ROWS, WIDTH, device="cuda")
        self.graph = torch.cuda.CUDAGraph() if with_graph else None
        if self.graph is not None:
            with torch.cuda.graph(self.graph, stream=capture_stream):
                self.result = self.network(self.rows)

    def __call__(self, turn: int) -> torch.Tensor:
        self.rows.copy_(torch.from_dlpack(cupy.tile(self.table[turn], 8)))
        if self.graph is None:
            return self.network(self.rows).cpu()
        self.graph.replay()
        return self.result.cpu()


torch.set_grad_enabled(False)
pool, capture_stream = gpualloc.default_pool(0), torch.cuda.Stream()
recipes = {"eager": (1, False), "graphed": (2, True)}

# cuBLAS takes a workspace at a stream's first product, which both models then share. So it is made outside any tag.
for stream in (torch.cuda.current_stream(), capture_stream):
    with torch.cuda.stream(stream):
        torch.nn.Linear(WIDTH, WIDTH, device="cuda")(torch.zeros(ROWS, WIDTH, device="cuda"))
torch.cuda.synchronize()

alone = {}
for name, recipe in recipes.items():
    model = Model(*recipe)
    alone[name] = [model(turn) for turn in range(3)]
    del model

models = {}
for name, recipe in recipes.items():
    with pool.tag(name):
        models[name] = Model(*recipe)
    pool.sleep(name)

for turn in range(3):
    for name, model in models.items():
        pool.wake(name)
        with pool.tag(name):
            assert torch.equal(model(turn), alone[name][turn])
        left = pool.sleep(name)
        assert pool.stats(name).reserved_bytes == 0
        print(f"turn {turn}: {name} gave the same bits as alone, and {left / 2**30:.2f} GiB left the card")
