// FlashInfer's fused all-reduce. It is compiled apart, since its header takes long.
#pragma once
#include "player.cuh"

// Times each of its forms, with at most `sms` blocks a rank. FlashInfer remembers the first number that it is given.
void play_flashinfer(const Player& player, const Case& c, int sms);
