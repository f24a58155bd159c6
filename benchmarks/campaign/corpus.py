"""Reads what collecting.py wrote."""

import json
from dataclasses import dataclass
from pathlib import Path

import inputs
import numpy as np
from product import Product

from gemmrepro.core.formats import FORMATS, Array
from gemmrepro.products.operands import Operands


@dataclass
class Record:
    version: int
    product: Product
    failed: str = ""  # why it has no output
    inputs_sha256: str = ""
    shape: tuple[int, ...] = ()
    device: str = ""
    software: str = ""
    # Against a second run without the fault, if there is one:
    changed: int = 0  # the elements that differ
    distance: float = 0.0  # the norm of the difference, over that of the second output

    @property
    def is_harmless(self) -> bool:
        """A fault that changed nothing on these inputs, and so is not counted as one."""
        return bool(self.product.fault) and not self.failed and not self.changed


def records(corpus: Path) -> list[Record]:
    lines = [json.loads(line) for file in corpus.glob("*.jsonl") for line in file.read_text().splitlines()]
    found = [Record(**line | {"product": Product(**line["product"])}) for line in lines]
    return sorted(found, key=lambda record: record.product.name)


def load(corpus: Path, record: Record) -> tuple[Operands, Array]:
    """The operands, rebuilt from the seed, and the output that was collected."""
    product = record.product
    operands = inputs.operands(product)
    if inputs.sha256(operands) != record.inputs_sha256:
        raise ValueError(f"{product.name}: the rebuilt inputs differ from those that ran")
    bits = np.load(corpus / "outputs" / f"{product.name}.npy")
    return operands, bits.view(FORMATS[product.out_dtype]).reshape(record.shape)
