"""An Ultralytics classifier, built from its YAML and trained offline on the digits, logged under standard names."""

import os
import shutil
from pathlib import Path

OUTPUT_DIRECTORY = Path("runs/ultralytics").resolve()
OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
os.environ.update(YOLO_OFFLINE="1", YOLO_CONFIG_DIR=str(OUTPUT_DIRECTORY))  # Ultralytics reads them on import.

from matplotlib.font_manager import findfont  # noqa: E402
from PIL import Image  # noqa: E402
from sklearn.datasets import load_digits  # noqa: E402
from torch.utils.tensorboard import SummaryWriter  # noqa: E402
from ultralytics import YOLO  # noqa: E402
from ultralytics.utils import USER_CONFIG_DIR  # noqa: E402

from trackmetrics.frameworks.ultralytics import attach  # noqa: E402

# Even offline, Ultralytics tries to download this font unless the file is there.
shutil.copyfile(findfont("DejaVu Sans"), USER_CONFIG_DIR / "Arial.ttf")

digits = load_digits()
for index, (pixels, digit) in enumerate(zip(digits.images, digits.target)):
    class_directory = OUTPUT_DIRECTORY / "digits" / ("train" if index < 1400 else "val") / str(digit)
    class_directory.mkdir(parents=True, exist_ok=True)
    Image.fromarray((pixels * 15).astype("uint8")).resize((32, 32)).save(class_directory / f"{index}.png")

model = YOLO("yolo11n-cls.yaml")
with SummaryWriter(OUTPUT_DIRECTORY / "tensorboard") as writer:
    attach(model, writer, OUTPUT_DIRECTORY / "log")
    model.train(
        data=OUTPUT_DIRECTORY / "digits",
        project=OUTPUT_DIRECTORY,
        epochs=3,
        imgsz=32,
        batch=32,
        nbs=32,
        workers=0,
        pretrained=False,
        amp=False,  # Its check downloads a model.
        fliplr=0,
        erasing=0,
        scale=0.1,
        auto_augment=None,
    )
print(f"Logged to {OUTPUT_DIRECTORY / 'tensorboard'} and {OUTPUT_DIRECTORY / 'log'}")
