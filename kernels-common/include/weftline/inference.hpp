// The steps of the kinds NORM, DEVICE_COUNTS and EXPERTS. A backend that declares those gives `run_image` a `RowSteps`.
#pragma once
#include "combine.hpp"
#include "dispatch.hpp"
#include "interpreter.hpp"
#include "norm.hpp"

namespace weftline {

struct RowSteps {
    static constexpr bool IS_PRESENT = true;

    // No move is under way during these steps, so they borrow the moves' tables.
    template <typename Memory>
    static INLINE Memory& borrow(Worker& worker) {
        static_assert(sizeof(Memory) <= sizeof(worker.moves), "the tables are large enough");
        return *reinterpret_cast<Memory*>(worker.moves);
    }

    static INLINE void prepare(Worker& worker) {
        if (worker.piece.work.flags & PARTS_IN_MEMORY) adopt_parts(worker.piece, borrow<u64[SEEKERS]>(worker));
    }

    static INLINE bool run(Worker& worker, Step step, const u64* items, Chunk chunk) {
        const Piece& piece = worker.piece;
        bool is_done = true, has_multicast = HAS_MULTICAST && step.has_multicast();
        if (has_multicast) multicast::begin_move();
        // These steps are all that their launches do, and they wait for nobody.
        if (step.action() >= LIST_PARTS && step.action() < RECEIVE_TOKENS) gpu::admit_next_launch();
        if (step.action() <= APPLY) normalize(piece, borrow<NormMemory>(worker), step, items, chunk);
        else if (step.action() == LIST_PARTS) is_done = list_parts(piece, borrow<CountsOperands>(worker));
        else if (step.action() <= SEND_TOKENS) is_done = send_tokens(piece, borrow<TokenSender>(worker), step.action() == COUNT_TOKENS);
        else if (step.action() == RECEIVE_TOKENS) is_done = receive_tokens(piece, borrow<TokenReceiver>(worker));
        else if (step.action() == SEND_ROWS) is_done = send_rows(piece, borrow<RowSender>(worker));
        else is_done = receive_rows(piece, borrow<RowReceiver>(worker));
        // The next move fills a table before its own barrier.
        gpu::barrier();
        return has_multicast ? multicast::end_move(piece) : is_done;
    }
};

}  // namespace weftline
