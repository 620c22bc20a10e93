"""Eight programs of a second or two."""

from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks.programs.parts import llama, shapes, side_streams


def train(model: Any, losses: Iterable[Any]) -> Iterator[Any]:
    import torch

    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-5)
    for loss in losses:
        loss.backward()
        yield loss.detach()
        yield torch.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
        optimizer.step()
        optimizer.zero_grad()


def token_losses(model: Any, steps: int, rows: tuple[int, int], lengths: tuple[int, int]) -> Iterator[Any]:
    import torch

    for _ in range(steps):
        ids = torch.randint(0, 30000, (shapes.randint(*rows), shapes.randint(*lengths)), device="cuda")
        yield model(input_ids=ids, labels=ids).loss


def gpt2_ragged() -> Iterator[Any]:
    import torch
    import transformers

    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).train()
    yield from train(model, token_losses(model, 24, (6, 12), (64, 1024)))


def lora_recompute() -> Iterator[Any]:
    import peft

    base = llama(12)
    base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"])).train()
    yield from train(model, token_losses(model, 14, (2, 8), (200, 3000)))


def llm_decode() -> Iterator[Any]:
    import torch

    model = llama(6).eval()
    greedy = {"min_new_tokens": 40, "max_new_tokens": 40, "do_sample": False, "pad_token_id": 0}
    for _ in range(5):
        ids = torch.randint(3, 30000, (shapes.randint(8, 48), shapes.randint(100, 1200)), device="cuda")
        yield model.generate(ids, attention_mask=torch.ones_like(ids), **greedy)[:, -40:].sum()


def resnet_streams() -> Iterator[Any]:
    import torch
    import torchvision

    with torch.device("cuda"):
        model = torchvision.models.resnet50()
    main, side = torch.cuda.current_stream(), side_streams()[0]

    def losses() -> Iterator[Any]:
        for size in [each for each in shapes.sample(range(160, 257, 8), 4) for _ in range(3)]:
            with torch.cuda.stream(side):
                images = torch.nn.functional.interpolate(torch.rand(64, 3, 512, 512, device="cuda"), size=size)
            main.wait_stream(side)
            side.wait_stream(main)
            yield model(images).square().mean()
            side.wait_stream(main)

    yield from train(model, losses())


def serve_streams(requests: int = 80) -> Iterator[Any]:
    import torch
    import transformers

    with torch.device("cuda"):
        model = transformers.BertModel(transformers.BertConfig()).half().eval()
    torch.cuda.synchronize()
    for request in range(requests):
        # Yielding inside the block keeps the stream current while the figure is stored.
        with torch.no_grad(), torch.cuda.stream(side_streams()[request % 4]):
            ids = torch.randint(0, 30000, (shapes.randint(1, 256), shapes.randint(16, 512)), device="cuda")
            yield model(ids).last_hidden_state.amax(-1).float().sum()
    torch.cuda.synchronize()  # the weights belong to the default stream, and are about to be freed


def gnn_sampled() -> Iterator[Any]:
    import torch
    from torch_geometric.nn import GAT

    model = GAT(128, 256, 3, 47, heads=4).cuda()

    def losses() -> Iterator[Any]:
        for _ in range(40):
            nodes = shapes.randint(20_000, 150_000)
            features = torch.randn(nodes, 128, device="cuda")
            edges = torch.randint(0, nodes, (2, nodes * shapes.randint(4, 12)), device="cuda")
            yield model(features, edges).square().mean()

    yield from train(model, losses())


def vit_mixed() -> Iterator[Any]:
    import timm
    import torch

    with torch.device("cuda"):
        model = timm.create_model("vit_base_patch16_224", dynamic_img_size=True).cuda()

    def loss() -> Any:
        side = 16 * shapes.randint(8, 24)
        with torch.autocast("cuda", torch.bfloat16):
            return model(torch.randn(shapes.randint(16, 64), 3, side, side, device="cuda")).float().square().mean()

    yield from train(model, (loss() for _ in range(24)))


def cupy_analytics(queries: int = 60) -> Iterator[Any]:
    import cupy

    kept = []
    for _ in range(queries):
        x = cupy.random.random(shapes.randint(1_000_000, 60_000_000), dtype="f4")
        y = cupy.sort(x[x > shapes.random() * 0.8])
        kept.append(cupy.concatenate([cupy.cumsum(y), cupy.unique((y * 1e6).astype("i4")).astype("f4")]))
        if len(kept) > 12:
            yield kept.pop(shapes.randrange(len(kept))).sum()  # read last, after memory has moved around it
