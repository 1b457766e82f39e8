// Hands the copies of a long direct plan to the host, which gives them to copy engines. Their addresses come with the
// handshake, so the host cannot queue them beforehand. hal-levelzero's `executor/ferry.rs` is the other side.
//
// Piece 0 asks for the whole of each transfer, and raises its flags afterwards. The other pieces move nothing and raise
// theirs at once, since no peer's launch ends without all of them.
#pragma once
#include "watch.hpp"

// A job flag of this backend's own. The job's scalar is then the address of the desk.
constexpr u8 IS_FERRIED = 128;

// A request's number; twice the number of the last that was answered, plus 1 if it was refused; the number of copies;
// and each one's source, target and size.
namespace desk {
constexpr u32 ASKED = 0, ANSWER = 64, COUNT = 128, COPIES = 136;
}

INLINE u64 list_copies(const Worker& w, u64 first) {
    Words plan = w.image + w.job().direct.plan_at;
    Words steps = plan + Lane{plan[0]}.steps_at(), transfers = steps + 1;
    u32 count = Step{steps[0]}.count();
    u64 next = first;
#pragma unroll 1
    for (u32 t = 0; t < count; t++) {
        Transfer transfer{transfers[t]};
        Words places = transfers + (count + transfer.first_place());
        u64 source = 0;
#pragma unroll 1
        for (u32 i = 0; i <= transfer.targets(); i++) {
            u64 address = w.locate(Place{places[i]}, Chunk{0, 0, 0});
            if (i == 0) source = address;
            if (address == source) continue;
            poke(next, source);
            poke(next + 8, address);
            poke(next + 16, w.count_of(transfer.extent()) << w.job().element_shift);
            next += 24;
        }
    }
    return (next - first) / 24;
}

// The first item of piece 0 calls this. It asks even if a peer has declined, so that the host can stop looking.
INLINE void ferry(const Worker& w) {
    u64 base = w.job().scalar, number = peek<u64>(base + desk::ASKED) + 1;
    poke(base + desk::COUNT, w.piece->is_declined ? 0 : list_copies(w, base + desk::COPIES));
    release();
    poke(base + desk::ASKED, number);
    release();
    auto is_answered = [&] { return peek<u64>(base + desk::ANSWER) >> 1 == number; };
    if (!await(w, NOBODY, is_answered)) {
        // The engines write this rank's output, so even a failed launch outlasts them. They wait for nobody.
#pragma unroll 1
        while (!is_answered()) refresh();
        return;
    }
    acquire();
    // If the host has refused, this piece makes all the copies.
    if (peek<u64>(base + desk::ANSWER) & 1 && !w.piece->is_declined) {
        w.piece->job.flags &= ~IS_FERRIED;
        w.piece->job.pieces = 1;
    }
}
