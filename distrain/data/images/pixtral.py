"""The processor of Mistral 3 and Pixtral, where torchvision is missing.

Their image processor does without it, but the module of transformers' own processor imports it.
"""

from typing import Any


class PixtralProcessor:
    """An image is a token for each merged patch, row by row. A break follows each row, and an end the last."""

    def __init__(
        self,
        image_processor: Any,
        tokenizer: Any,
        patch_size: int = 16,
        spatial_merge_size: int = 1,
        chat_template: str | None = None,
        image_token: str = "[IMG]",
        image_break_token: str = "[IMG_BREAK]",
        image_end_token: str = "[IMG_END]",
    ) -> None:
        self.image_processor, self.tokenizer, self.chat_template = image_processor, tokenizer, chat_template
        self.image_token, self._break, self._end = image_token, image_break_token, image_end_token
        self._token_side = patch_size * spatial_merge_size

    @staticmethod
    def get_attributes() -> list[str]:
        return ["image_processor", "tokenizer"]

    def __call__(self, text: list[str], images: list[list[Any]], add_special_tokens: bool, **settings: Any) -> Any:
        """For one text and its images."""
        inputs = self.image_processor(images[0], patch_size=self._token_side, **settings)
        expanded, *rest = text[0].split(self.image_token)
        for (height, width), after in zip(inputs["image_sizes"].tolist(), rest, strict=True):
            rows = [self.image_token * (width // self._token_side)] * (height // self._token_side)
            expanded += self._break.join(rows) + self._end + after
        return {**self.tokenizer([expanded], add_special_tokens=add_special_tokens, return_tensors="pt"), **inputs}
