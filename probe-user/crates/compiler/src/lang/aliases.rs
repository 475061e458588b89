//! Members of kernel structs that are macros for other members, and so are in no debug info.

/// The dotted path of members that `member` stands for. This kernel may still lack that path.
pub(crate) fn kernel_alias(record: &str, member: &str) -> Option<&'static str> {
    aliases_of(record).iter().find(|(alias, _)| *alias == member).map(|(_, path)| *path)
}

pub(crate) fn kernel_aliases(record: &str) -> impl Iterator<Item = &'static str> + use<> {
    aliases_of(record).iter().map(|(alias, _)| *alias)
}

fn aliases_of(record: &str) -> &'static [(&'static str, &'static str)] {
    match record {
        "sock" => &[
            ("sk_addrpair", "__sk_common.skc_addrpair"),
            ("sk_bind_node", "__sk_common.skc_bind_node"),
            ("sk_bound_dev_if", "__sk_common.skc_bound_dev_if"),
            ("sk_cookie", "__sk_common.skc_cookie"),
            ("sk_daddr", "__sk_common.skc_daddr"),
            ("sk_dontcopy_begin", "__sk_common.skc_dontcopy_begin"),
            ("sk_dontcopy_end", "__sk_common.skc_dontcopy_end"),
            ("sk_dport", "__sk_common.skc_dport"),
            ("sk_family", "__sk_common.skc_family"),
            ("sk_flags", "__sk_common.skc_flags"),
            ("sk_hash", "__sk_common.skc_hash"),
            ("sk_incoming_cpu", "__sk_common.skc_incoming_cpu"),
            ("sk_ipv6only", "__sk_common.skc_ipv6only"),
            ("sk_net", "__sk_common.skc_net"),
            ("sk_net_refcnt", "__sk_common.skc_net_refcnt"),
            ("sk_node", "__sk_common.skc_node"),
            ("sk_nulls_node", "__sk_common.skc_nulls_node"),
            ("sk_num", "__sk_common.skc_num"),
            ("sk_portpair", "__sk_common.skc_portpair"),
            ("sk_prot", "__sk_common.skc_prot"),
            ("sk_rcv_saddr", "__sk_common.skc_rcv_saddr"),
            ("sk_refcnt", "__sk_common.skc_refcnt"),
            ("sk_reuse", "__sk_common.skc_reuse"),
            ("sk_reuseport", "__sk_common.skc_reuseport"),
            ("sk_rx_queue_mapping", "__sk_common.skc_rx_queue_mapping"),
            ("sk_rxhash", "__sk_common.skc_rxhash"),
            ("sk_state", "__sk_common.skc_state"),
            ("sk_tx_queue_mapping", "__sk_common.skc_tx_queue_mapping"),
            ("sk_v6_daddr", "__sk_common.skc_v6_daddr"),
            ("sk_v6_rcv_saddr", "__sk_common.skc_v6_rcv_saddr"),
            ("sk_rmem_alloc", "sk_backlog.rmem_alloc"),
        ],
        "inet_sock" => &[
            ("inet_daddr", "sk.__sk_common.skc_daddr"),
            ("inet_dport", "sk.__sk_common.skc_dport"),
            ("inet_num", "sk.__sk_common.skc_num"),
            ("inet_rcv_saddr", "sk.__sk_common.skc_rcv_saddr"),
        ],
        "request_sock" => &[
            ("rsk_hash", "__req_common.skc_hash"),
            ("rsk_listener", "__req_common.skc_listener"),
            ("rsk_rcv_wnd", "__req_common.skc_rcv_wnd"),
            ("rsk_refcnt", "__req_common.skc_refcnt"),
            ("rsk_window_clamp", "__req_common.skc_window_clamp"),
        ],
        "inet_request_sock" => &[
            ("ir_cookie", "req.__req_common.skc_cookie"),
            ("ir_iif", "req.__req_common.skc_bound_dev_if"),
            ("ir_loc_addr", "req.__req_common.skc_rcv_saddr"),
            ("ir_num", "req.__req_common.skc_num"),
            ("ir_rmt_addr", "req.__req_common.skc_daddr"),
            ("ir_rmt_port", "req.__req_common.skc_dport"),
            ("ir_v6_loc_addr", "req.__req_common.skc_v6_rcv_saddr"),
            ("ir_v6_rmt_addr", "req.__req_common.skc_v6_daddr"),
            ("ireq_family", "req.__req_common.skc_family"),
            ("ireq_net", "req.__req_common.skc_net"),
            ("ireq_state", "req.__req_common.skc_state"),
        ],
        "inet_timewait_sock" => &[
            ("tw_bind_node", "__tw_common.skc_bind_node"),
            ("tw_bound_dev_if", "__tw_common.skc_bound_dev_if"),
            ("tw_cookie", "__tw_common.skc_cookie"),
            ("tw_daddr", "__tw_common.skc_daddr"),
            ("tw_dport", "__tw_common.skc_dport"),
            ("tw_dr", "__tw_common.skc_tw_dr"),
            ("tw_family", "__tw_common.skc_family"),
            ("tw_hash", "__tw_common.skc_hash"),
            ("tw_ipv6only", "__tw_common.skc_ipv6only"),
            ("tw_net", "__tw_common.skc_net"),
            ("tw_node", "__tw_common.skc_nulls_node"),
            ("tw_num", "__tw_common.skc_num"),
            ("tw_prot", "__tw_common.skc_prot"),
            ("tw_rcv_saddr", "__tw_common.skc_rcv_saddr"),
            ("tw_refcnt", "__tw_common.skc_refcnt"),
            ("tw_reuse", "__tw_common.skc_reuse"),
            ("tw_reuseport", "__tw_common.skc_reuseport"),
            ("tw_state", "__tw_common.skc_state"),
            ("tw_tclass", "tw_tos"),
            ("tw_v6_daddr", "__tw_common.skc_v6_daddr"),
            ("tw_v6_rcv_saddr", "__tw_common.skc_v6_rcv_saddr"),
        ],
        "in6_addr" => &[
            ("s6_addr", "in6_u.u6_addr8"),
            ("s6_addr16", "in6_u.u6_addr16"),
            ("s6_addr32", "in6_u.u6_addr32"),
        ],
        _ => &[],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_alias_belongs_to_its_own_struct() {
        assert_eq!(kernel_alias("sock", "sk_state"), Some("__sk_common.skc_state"));
        assert_eq!(kernel_alias("inet_sock", "sk_state"), None);
        assert!(kernel_aliases("in6_addr").eq(["s6_addr", "s6_addr16", "s6_addr32"]));
        assert_eq!(kernel_aliases("file").count(), 0);
    }
}
