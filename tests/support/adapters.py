import torch
import transformers


def save_adapter(base, folder, seed=0):
    """A random LoRA adapter, as PEFT saves it. Returns the model with it, unmerged."""
    import peft

    torch.manual_seed(seed)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), settings)
    adapted.save_pretrained(folder)
    return adapted.eval()
