// Other names that templates from outside the package may use.

#define Barrier Mbarrier

#define Cursor PipelineState

#define Ring Pipeline

#define address_in_block mapa

#define arrive mbarrier_arrive

#define arrive_after_copies cp_async_mbarrier_arrive

#define arrive_expecting mbarrier_arrive_expect_tx

#define arrive_in_block mbarrier_arrive_remote

#define arrive_in_cluster cluster_arrive

#define commit_copies cp_async_commit

#define copy_async cp_async

#define copy_box tma_load_2d

#define copy_bulk tma_load_1d

#define copy_word_async cp_async_partial_word

#define expect_bytes mbarrier_expect_tx

#define init_barrier mbarrier_init

#define lesser minimum

#define let_next_kernel_start pdl_launch_dependents

#define lower_registers setmaxnreg_dec

#define multicast_bulk tma_load_1d_multicast

#define pin fence_operand

#define power_of_two ex2_approx

#define publish_barriers fence_mbarrier_init

#define publish_to_async fence_proxy_async

#define raise_registers setmaxnreg_inc

#define reciprocal rcp_approx

#define send_one_to_block st_async

#define send_to_block st_async_v4

#define sync_cluster cluster_sync

#define sync_threads named_barrier_sync

#define wait_for_cluster cluster_wait

#define wait_for_copies cp_async_wait

#define wait_for_phase mbarrier_wait

#define wait_for_previous_kernel pdl_wait
