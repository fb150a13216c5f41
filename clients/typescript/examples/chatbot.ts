// A chatbot in the terminal: node dist/examples/chatbot.js [localhost:50051]

import { createInterface } from "node:readline";

import { Client, type Message } from "gta-client";

const client = new Client(process.argv[2], { apiKey: process.env.GTA_API_KEY });
const messages: Message[] = [];

process.stdout.write("You: ");
for await (const line of createInterface(process.stdin)) {
  messages.push({ role: "user", content: line });
  let reply = "";
  process.stdout.write("Bot: ");
  for await (const chunk of client.stream({ messages, maxTokens: 200 })) {
    process.stdout.write(chunk.text);
    reply += chunk.text;
  }
  messages.push({ role: "assistant", content: reply });
  process.stdout.write("\nYou: ");
}
client.close();
