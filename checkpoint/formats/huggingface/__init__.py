"""The folders that transformers and PEFT load. The formats of their files read them."""
