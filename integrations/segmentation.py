"""Finds lesions in synthetic scans from two scanners, and reports Dice per image, per scanner and over all pixels.

Pooled Dice is dominated by the large lesions. The mean over images gives a small lesion the same say, counts a false
alarm in a healthy scan as 0, and leaves out a healthy scan that is predicted so.
"""

import torch
from torch import nn

import trackmetrics as tm
from trackmetrics import functional as F


def generate_scans(count):
    """Return images with one disc each, its mask, and the scanner. A quarter are healthy, and one scanner is noisy."""
    grid = torch.stack(torch.meshgrid(torch.arange(32), torch.arange(32), indexing="ij"))
    centres, radii = torch.randint(8, 24, (count, 2, 1, 1)), torch.randint(2, 8, (count, 1, 1))
    masks = ((grid - centres).square().sum(1) <= radii**2) & (torch.rand(count, 1, 1) > 0.25)
    is_portable = torch.rand(count) < 0.3
    images = masks + torch.randn(masks.shape) * torch.where(is_portable, 1.2, 0.4)[:, None, None]
    return images[:, None], masks, ["portable" if flag else "fixed" for flag in is_portable]


torch.manual_seed(0)
images, masks, scanners = generate_scans(96)
model = nn.Conv2d(1, 1, 5, padding=2)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
metrics = tm.StreamMetrics(dice=F.per_sample(F.Dice()), pooled_dice=F.Dice(), from_logits=True)

for _ in range(3):
    for _ in range(30):
        train_images, train_masks, _ = generate_scans(16)
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(train_images)[:, 0], train_masks.float()).backward()
        optimizer.step()
    metrics.reset()
    with torch.no_grad():
        for start in range(0, len(images), 20):
            rows = slice(start, start + 20)
            metrics.update(model(images[rows]), masks[rows], groups=scanners[rows])
    metrics.log_to("runs/segmentation", phase="val", epoch_end=True)

print(f"all\t{metrics.avg:.3f}")
for scanner, result in metrics.by_group.items():
    print(f"{scanner}\t{result:.3f}")
