"""What people would run on small real sets without dltoolkit. Each gives its seconds and its score on `test`.

None of them is tuned. fastai holds a tenth of `train` out, as dltoolkit does, and the others train on all of it.
"""

import time
from pathlib import Path

import numpy as np
import segmentation_models_pytorch as smp
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import jaccard_score
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

VOID = 255
in_bf16 = torch.autocast("cpu", enabled=bool(torch.cpu.get_capabilities().get("avx512_bf16")))


def fine_tune_with_fastai(train: Path, test: Path) -> tuple[float, float]:
    """A pretrained ResNet-18: an epoch for the head, and then four for all of it, or enough for 100 steps."""
    import fastai.vision.all as fastai

    began = time.perf_counter()
    loaders = fastai.ImageDataLoaders.from_folder(
        train, valid_pct=0.1, bs=16, seed=0, item_tfms=fastai.Resize(224), batch_tfms=fastai.aug_transforms()
    )
    torch.manual_seed(0)
    learner = fastai.vision_learner(loaders, "resnet18.a1_in1k", path=".")
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(max(4, 100 // len(loaders.train)))
        seconds = time.perf_counter() - began
        scores, classes = learner.get_preds(dl=loaders.test_dl(fastai.get_image_files(test), with_labels=True))
    return seconds, float(fastai.accuracy(scores, classes))


def probe(train: Path, test: Path) -> tuple[float, float]:
    """Logistic regression on DINOv2's class token and mean patch."""
    began = time.perf_counter()
    model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224).eval()
    scaling = v2.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    prepare = v2.Compose([v2.Resize((224, 224)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), scaling])

    @torch.inference_mode()
    @in_bf16
    def features(split: Path) -> tuple[torch.Tensor, list[int]]:
        images = datasets.ImageFolder(split, prepare)
        tokens = (model.forward_features(batch).float() for batch, _ in torch.utils.data.DataLoader(images, 8))
        return torch.cat([torch.cat([each[:, 0], each[:, 1:].mean(1)], 1) for each in tokens]), images.targets

    known, classes = features(train)
    mean, spread = known.mean(0), known.var(0).mean().sqrt()
    head = LogisticRegression(C=0.1, max_iter=1000).fit((known - mean) / spread, classes)
    seconds = time.perf_counter() - began
    unseen, classes = features(test)
    return seconds, head.score((unseen - mean) / spread, classes)


def _scenes(split: Path) -> tuple[torch.Tensor, torch.Tensor]:
    images, masks = (
        torch.from_numpy(np.stack([Image.open(file) for file in sorted((split / name).iterdir())]))
        for name in ("images", "masks")
    )
    scaling = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    return scaling(images.permute(0, 3, 1, 2) / 255), masks.long()


def unet_in_a_loop(train: Path, test: Path, steps: int = 400) -> tuple[float, float]:
    """Segmentation Models PyTorch's U-Net on a pretrained ResNet-18, on batches of eight crops of 224 px."""
    began = time.perf_counter()
    torch.manual_seed(0)
    images, masks = _scenes(train)
    is_binary = masks.unique().tolist() == [0, VOID]
    if is_binary:
        masks //= VOID
    count = int(masks[masks != VOID].max()) + 1
    model = smp.Unet("tu-resnet18", encoder_weights=True, classes=count).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps)
    dice = smp.losses.DiceLoss("multiclass", ignore_index=VOID)
    augment = v2.Compose([v2.RandomCrop(224), v2.RandomHorizontalFlip()])
    for _ in range(steps):
        crops = [augment(images[row], tv_tensors.Mask(masks[row])) for row in torch.randperm(len(images))[:8]]
        batch, truth = map(torch.stack, zip(*crops, strict=True))
        with in_bf16:
            scores = model(batch.to(memory_format=torch.channels_last)).float()
        (torch.nn.functional.cross_entropy(scores, truth, ignore_index=VOID) + dice(scores, truth)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    seconds = time.perf_counter() - began
    images, masks = _scenes(test)
    if is_binary:
        masks //= VOID
    with torch.inference_mode():
        predicted = torch.cat([model.eval()(batch).argmax(1) for batch in images.split(8)])
    return seconds, jaccard_score(masks[masks != VOID], predicted[masks != VOID], average="macro")
