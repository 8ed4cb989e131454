"""Translation between unlike APIs, through one shared form.

    the call    from_chat, from_responses, from_messages  ->  form.Call  ->  to_chat, to_messages
    the answer  listeners (Chat, Messages)  ->  voice.Voice  ->  chat_voice, responses_voice, messages_voice

A whole answer takes the same way as a streamed one, so the two cannot differ.
"""
