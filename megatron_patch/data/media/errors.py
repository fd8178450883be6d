"""The error for a media file that cannot be trained on."""


class MediaError(Exception):
    """`reason` completes the sentence "The file ...". It holds no sizes, so that equal causes count together."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.reason
