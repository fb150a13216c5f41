"""A chatbot in the terminal: python chatbot.py [localhost:50051]"""

import os
import sys

from gta_client import Client, Message

messages: list[Message] = []

with Client(*sys.argv[1:2], api_key=os.environ.get("GTA_API_KEY")) as client:
    print("You: ", end="", flush=True)
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        reply = ""
        print("Bot: ", end="")
        with client.stream(messages=messages, max_tokens=200) as stream:
            for chunk in stream:
                print(chunk.text, end="", flush=True)
                reply += chunk.text
        messages.append({"role": "assistant", "content": reply})
        print("\nYou: ", end="", flush=True)
