"""Synthetic annotations and media. They are lossless and need no resizing, so every CPU reads the same pixels."""

import json
import random

import av
import numpy as np
import yaml
from PIL import Image

WORDS = ("red", "ball", "on", "the", "left", "dog", "a", "sky")
SIZES = ((16, 16), (24, 16), (16, 32))  #: widths and heights, in whole tokens of the tiny models


class Sources:
    """Writes into `folder`, the same files each time."""

    def __init__(self, folder):
        self.folder, self.random, self.files = folder, random.Random(0), 0
        folder.mkdir()

    def write_chat(self):
        rows = [row for _ in range(3) for row in self._one_of_each_kind()]
        self._write_rows("chat", rows)

    def write_captions(self):
        self._write_rows("captions", [{"image": self._image(), "caption": self._words()} for _ in range(12)])

    def write_objects(self):
        def marked(question, answer, **objects):
            return {"messages": turns(question, answer), "images": [self._image((24, 16))], "objects": objects}

        thinking = turns(self._words(), self._words())
        thinking[1]["reasoning_content"] = self._words()
        rows = [
            marked("<image>Find <ref-object>.", "<bbox>", ref=["dog"], bbox=[[2, 3, 20.5, 12]]),
            marked("<image>And <bbox>?", "<ref-object>", ref=["sky"], bbox=[[7, 9]]),
            marked("<image>Where?", "At <bbox>.", bbox=[[0.25, 0.5, 0.75, 1]], bbox_type="norm1"),
            {"messages": thinking},
            {"messages": turns("<video>Then?", self._words()), "videos": [self._video(8)], "clip": [1, 3]},
        ]
        self._write_rows("objects", rows)

    def write_meta_file(self):
        settings = {"twice": {"repeat_time": 2, "max_dynamic_patch": 2}, "once": {}}
        for name in settings:
            self._write_rows(name, [self._question() for _ in range(6)])
        meta = {name: {"root": ".", "annotation": f"{name}.jsonl", **keys} for name, keys in settings.items()}
        (self.folder / "repeated.json").write_text(json.dumps(meta))

    def write_regions(self):
        def region(number):
            x, y, side = self.random.randint(0, 12), self.random.randint(0, 6), self.random.randint(4, 9)
            masks = [
                [[x, y, x + side, y, x, y + side]],
                {"size": [16, 24], "counts": [16 * x + y, 3, 381 - 16 * x - y]},
            ]
            phrases = [self.random.choice(WORDS), self._words()]
            return {"box": [x, y, x + side, y + side], "phrases": phrases, "mask": masks[number % 2]}

        kinds = [
            {"phrasing": "instances", "task": "recognition", "absent": ["cat"]},
            {"phrasing": "expressions"},
            {"phrasing": "grounding"},
            {"phrasing": "descriptions"},
        ]
        rows = [
            {"image": self._image((24, 16)), "regions": [*map(region, range(1 + number % 3))], **kinds[number % 4]}
            for number in range(10)
        ]
        self._write_rows("regions", [*rows[:8], *(row | {"split": "val"} for row in rows[8:])])

    def _one_of_each_kind(self):
        words, image = self._words, self._image
        talk = [{"role": "system", "content": "Hé"}, *turns("<image>A?", words(), "<image>B?", words())]
        return [
            self._question(),
            {"messages": talk, "images": [image(), image()]},
            {"messages": turns("<video>What?", words()), "videos": [self._video(4)]},
            {"messages": turns("<video>", words()), "videos": [[image((16, 16)) for _ in range(3)]], "fps": 1},
            {"image": image(), "question": words(), "answers": ["red", "a dog"], "answer_weights": [0.6, 0.4]},
            {"texts": [words(), None, words()], "images": [None, image(), None]},
            {"text": f"{words()}. {words()}."},
            {"messages": turns(words(), words())},
            self._question(),
        ]

    def _question(self):
        return {"messages": turns(f"<image>{self._words()}?", self._words()), "images": [self._image()]}

    def _words(self):
        return " ".join(self.random.choices(WORDS, k=self.random.randint(1, 4)))

    def _pixels(self, size):
        """Blocks of random colours, which take little room."""
        blocks = np.frombuffer(self.random.randbytes(4 * 4 * 3), np.uint8).reshape(4, 4, 3)
        return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)

    def _new_name(self, suffix):
        self.files += 1
        return f"{self.files}{suffix}"

    def _image(self, size=None):
        self._pixels(size or self.random.choice(SIZES)).save(self.folder / (name := self._new_name(".png")))
        return name

    def _video(self, frames):
        with av.open(str(self.folder / (name := self._new_name(".mp4"))), "w") as container:
            stream = container.add_stream("libx264rgb", rate=2, options={"qp": "0"})
            stream.width, stream.height, stream.pix_fmt = 16, 16, "rgb24"
            for _ in range(frames):
                container.mux(stream.encode(av.VideoFrame.from_image(self._pixels((16, 16)))))
            container.mux(stream.encode())
        return name

    def _write_rows(self, name, rows):
        lines = [json.dumps({"id": f"{name}-{number}", **row}) + "\n" for number, row in enumerate(rows)]
        (self.folder / f"{name}.jsonl").write_text("".join(lines))


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def write_blend(path, train, val):
    """`train` gives each dataset's weight."""
    splits = {
        "train": {"blend": [{"path": name, "weight": weight} for name, weight in train.items()]},
        "val": {"blend": [{"path": name} for name in val]},
    }
    path.write_text(yaml.safe_dump({"__module__": "megatron.energon", "__class__": "MetadatasetV2", "splits": splits}))
